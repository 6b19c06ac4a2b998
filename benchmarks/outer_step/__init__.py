"""How DiLoCo's automatic outer step compares with fixed settings, and with training alone."""
