# Etch depth at 89 sites, from a table with one row per wafer.
# oxide_etch_* is measured on the finished wafer, so it is not an input.
# Data: TU Chemnitz and Fraunhofer ENAS, Zenodo 17122442, CC BY 4.0.
name: bosch-etch
columns:
  lot: lot_number
  wafer: experiment_key
  time: date
  context: [conditioning]
inputs:
  - wafer_number  # the position in the lot
  - "*_s"
  - "SourceRF*"
  - "Gas5Flow_*"
  - "PlatenRF*"
  - preox_thickness_mean
measurements:
  si_etch:
    columns: ["si_etch_*"]
    unit: µm
    sites: {  # mm from the centre
      si_etch_x-95_y-19: [-95, -19], si_etch_x-95_y0: [-95, 0], si_etch_x-95_y19: [-95, 19],
      si_etch_x-76_y-57: [-76, -57], si_etch_x-76_y-38: [-76, -38], si_etch_x-76_y-19: [-76, -19],
      si_etch_x-76_y0: [-76, 0], si_etch_x-76_y19: [-76, 19], si_etch_x-76_y38: [-76, 38],
      si_etch_x-76_y57: [-76, 57], si_etch_x-57_y-76: [-57, -76], si_etch_x-57_y-57: [-57, -57],
      si_etch_x-57_y-38: [-57, -38], si_etch_x-57_y-19: [-57, -19], si_etch_x-57_y0: [-57, 0],
      si_etch_x-57_y19: [-57, 19], si_etch_x-57_y38: [-57, 38], si_etch_x-57_y57: [-57, 57],
      si_etch_x-57_y76: [-57, 76], si_etch_x-38_y-76: [-38, -76], si_etch_x-38_y-57: [-38, -57],
      si_etch_x-38_y-38: [-38, -38], si_etch_x-38_y-19: [-38, -19], si_etch_x-38_y0: [-38, 0],
      si_etch_x-38_y19: [-38, 19], si_etch_x-38_y38: [-38, 38], si_etch_x-38_y57: [-38, 57],
      si_etch_x-38_y76: [-38, 76], si_etch_x-19_y-95: [-19, -95], si_etch_x-19_y-76: [-19, -76],
      si_etch_x-19_y-57: [-19, -57], si_etch_x-19_y-38: [-19, -38], si_etch_x-19_y-19: [-19, -19],
      si_etch_x-19_y0: [-19, 0], si_etch_x-19_y19: [-19, 19], si_etch_x-19_y38: [-19, 38],
      si_etch_x-19_y57: [-19, 57], si_etch_x-19_y76: [-19, 76], si_etch_x-19_y95: [-19, 95],
      si_etch_x0_y-95: [0, -95], si_etch_x0_y-76: [0, -76], si_etch_x0_y-57: [0, -57],
      si_etch_x0_y-38: [0, -38], si_etch_x0_y-19: [0, -19], si_etch_x0_y0: [0, 0],
      si_etch_x0_y19: [0, 19], si_etch_x0_y38: [0, 38], si_etch_x0_y57: [0, 57],
      si_etch_x0_y76: [0, 76], si_etch_x0_y95: [0, 95], si_etch_x19_y-95: [19, -95],
      si_etch_x19_y-76: [19, -76], si_etch_x19_y-57: [19, -57], si_etch_x19_y-38: [19, -38],
      si_etch_x19_y-19: [19, -19], si_etch_x19_y0: [19, 0], si_etch_x19_y19: [19, 19],
      si_etch_x19_y38: [19, 38], si_etch_x19_y57: [19, 57], si_etch_x19_y76: [19, 76],
      si_etch_x19_y95: [19, 95], si_etch_x38_y-76: [38, -76], si_etch_x38_y-57: [38, -57],
      si_etch_x38_y-38: [38, -38], si_etch_x38_y-19: [38, -19], si_etch_x38_y0: [38, 0],
      si_etch_x38_y19: [38, 19], si_etch_x38_y38: [38, 38], si_etch_x38_y57: [38, 57],
      si_etch_x38_y76: [38, 76], si_etch_x57_y-76: [57, -76], si_etch_x57_y-57: [57, -57],
      si_etch_x57_y-38: [57, -38], si_etch_x57_y-19: [57, -19], si_etch_x57_y0: [57, 0],
      si_etch_x57_y19: [57, 19], si_etch_x57_y38: [57, 38], si_etch_x57_y57: [57, 57],
      si_etch_x57_y76: [57, 76], si_etch_x76_y-57: [76, -57], si_etch_x76_y-38: [76, -38],
      si_etch_x76_y-19: [76, -19], si_etch_x76_y0: [76, 0], si_etch_x76_y19: [76, 19],
      si_etch_x76_y38: [76, 38], si_etch_x76_y57: [76, 57], si_etch_x95_y-19: [95, -19],
      si_etch_x95_y0: [95, 0], si_etch_x95_y19: [95, 19],
    }
    zones:  # the data set states no spec
      edge: {radius: {lower: 80}}
      centre: {radius: {upper: 40}}
  roll_off: {difference_of: [si_etch.edge, si_etch.centre]}
  uniformity: {std_of: si_etch}
