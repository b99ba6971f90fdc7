"""What a job will do and need, decided before any weight is downloaded."""
