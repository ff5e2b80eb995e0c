# Removal rate in chemical-mechanical polishing, from a table with one row per wafer and stage.
# Data: PHM Society 2016 Data Challenge.
name: phm-cmp
columns:
  lot: period  # the data has no lots; a source file of up to 8 hours stands in for one
  wafer: [WAFER_ID, STAGE]
  time: start_time
  context: [STAGE, chamber_group]
inputs: [duration_s, max_gap_s, n_samples, "*_mean", "*_std", "*_min", "*_max"]
measurements:
  removal_rate: {columns: [AVG_REMOVAL_RATE]}
earlier_metrology: {delay: 0, share: 1}
