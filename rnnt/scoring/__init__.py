"""Word and character error rates, and the reports behind them."""
