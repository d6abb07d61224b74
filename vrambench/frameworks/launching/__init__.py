"""What the frameworks' launchers share. Forecasting imports none of it."""
