# Etch depth from the sensor trace, with the published table of 89 points read as a map:
#   hcm-monitor train trace.parquet --metrology Si_Oxide_etch_89_points.csv --profile ... --model ...
# Data: TU Chemnitz and Fraunhofer ENAS, Zenodo 17122442, CC BY 4.0.
name: bosch-map
columns:
  lot: lot_number
  wafer: wafer_number
derived:
  position: {column: wafer_number}  # an id is never an input, but a copy of it can be
  phase:  # the process alternates, and the etch gas shows which phase it is in
    column: Gas5Flow
    groups: {etch: {lower: 500}, pass: {upper: 100}}
traces:
  clock: t_s
  step: phase
  signals: ["SourceRF*", "PlatenRF*", Gas5Flow]
maps:
  depth: {value: si_etch, x: X, y: Y, unit: µm, diameter: 200}
inputs: [position, "duration*", "*_etch_*", "*_pass_*"]
measurements:
  depth: {map: depth, unit: µm}
  mean_depth: {map: depth, figure: mean, unit: µm}
  depth_range: {map: depth, figure: gbir, unit: µm}  # the points are too far apart for SFQR
