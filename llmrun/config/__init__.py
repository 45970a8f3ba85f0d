"""Options as checked, immutable values. It may use `system`, and knows no device."""
