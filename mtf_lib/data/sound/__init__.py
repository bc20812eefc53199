"""Sound: its files, its spectra, and rows of it with transcripts."""
