"""Turn the calibration source into token ids: some to calibrate on, others held out."""
