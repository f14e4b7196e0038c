"""The regression expert: structural regression, smoothed residuals and an error scale."""
