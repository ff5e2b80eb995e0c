"""Is the model still as good as its calibration says?"""
