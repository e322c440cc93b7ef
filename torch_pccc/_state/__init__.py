"""States: how they are declared, filled, merged and saved. Nothing here knows of a particular statistic."""
