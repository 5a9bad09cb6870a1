"""Sequential Monte Carlo: tempering from the prior, and updates between posteriors."""
