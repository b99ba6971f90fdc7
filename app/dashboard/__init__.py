"""The dashboard: pages drawn on the server, one stylesheet and a little script."""
