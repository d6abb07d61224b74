"""Job and constants in, forecast out."""
