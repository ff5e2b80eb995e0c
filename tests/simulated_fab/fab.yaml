# A simulated fab that saws, laps and polishes 300 mm wafers. No real wafer is behind these data.
name: Simulated fab
columns:
  lot: lot_id
  wafer: wafer_id
  join: wafer
  time: polished_at
  context: [saw_tool, lap_tool, polish_tool, product]
  measured_at: measured_at
  gauge: gauge_id
inputs: ["saw_*", "lap_*", "dsp_*"]
measurements:
  thickness:
    columns: ["thk_*"]
    unit: µm
    spec: {lower: 773, upper: 776.5}
    sites:
      thk_01: [0, 0]
      thk_02: [70, 0]
      thk_03: [0, 70]
      thk_04: [-70, 0]
      thk_05: [0, -70]
      thk_06: [140, 0]
      thk_07: [0, 140]
      thk_08: [-140, 0]
      thk_09: [0, -140]
      thk_10: [99, -99]
      thk_11: [99, 99]
      thk_12: [-99, 99]
      thk_13: [-99, -99]
    tolerance: 0.45
  ttv:
    range_of: thickness
    unit: µm
    spec: {upper: 2.0}
  bow:
    columns: [bow]
    unit: µm
    spec:
      by: product
      values:
        P1: {lower: -12, upper: 12}
      default: {lower: -15, upper: 15}
  warp:
    columns: [warp]
    unit: µm
    spec: {upper: 30}
calibration: {percentile: 95, per: lot, coverage: 0.9}
earlier_metrology: {delay: 3d, share: 0.12}  # three wafers of 25, up to three days late
