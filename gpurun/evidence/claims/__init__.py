"""What a run's records say, held against each other and against the raw data. One module a subject."""
