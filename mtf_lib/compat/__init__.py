"""Every repair to another library, and every use of its private parts: a file for each."""
