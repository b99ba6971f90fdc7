"""Steps are child processes: files in, files out. See `app.core.protocol`."""
