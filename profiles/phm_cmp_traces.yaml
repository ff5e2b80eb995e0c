# Removal rate in chemical-mechanical polishing, from the sensor traces and the published label files:
#   hcm-monitor train trace_train.parquet --metrology CMP-training-removalrate.csv --profile ... --model ...
# Data: PHM Society 2016 Data Challenge.
name: phm-cmp-traces
columns:
  lot: WAFER_ID  # the data has no lots; this keeps both stages of a wafer in the same fold
  wafer: [WAFER_ID, STAGE]
  time: TIMESTAMP
  context: [STAGE, chamber_group]
derived:  # chambers 1, 2, 3 and 4, 5, 6 are the same three steps on the two halves of the tool
  step:
    column: CHAMBER
    groups: {step1: [1, 4], step2: [2, 5], step3: [3, 6]}
  chamber_group:
    column: CHAMBER
    groups: {"123": [1, 2, 3], "456": [4, 5, 6]}
traces:
  step: step
  signals: ["USAGE_*", "*_PRESSURE", "SLURRY_*", "*_ROTATION", DRESSING_WATER_STATUS]
  statistics: [mean, std, min, max, median]
inputs: ["duration*", "USAGE_*", "*_PRESSURE_*", "SLURRY_*", "*_ROTATION_*", "DRESSING_*"]
measurements:
  removal_rate: {columns: [AVG_REMOVAL_RATE]}
earlier_metrology: {delay: 0, share: 1}
