# Etch depth at 89 sites, from the sensor trace and the published table with one row per site:
#   hcm-monitor train trace.parquet --metrology Si_Oxide_etch_89_points.csv --profile ... --model ...
# Data: TU Chemnitz and Fraunhofer ENAS, Zenodo 17122442, CC BY 4.0.
name: bosch-etch-traces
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
long:
  sites: {x: X, y: Y, unit: µm, values: [si_etch]}
inputs: [position, "duration*", "*_etch_*", "*_pass_*"]
measurements:
  si_etch: {columns: ["si_etch_*"], unit: µm}
