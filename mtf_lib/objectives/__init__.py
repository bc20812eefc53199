"""What training minimizes: a file for each objective."""
