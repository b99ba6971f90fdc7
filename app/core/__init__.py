"""Pure rules: no database, no network, no tensor library."""
