"""Models in the formats of others: importing them, and exporting ours."""
