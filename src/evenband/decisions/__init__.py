"""What a calibrated model says beyond intervals: chances, samples, means, totals and reasons."""
