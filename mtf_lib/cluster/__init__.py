"""Several hosts working on one job."""
