"""The HTTP server: its port, connections, access rules and table of routes."""
