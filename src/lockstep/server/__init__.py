"""The HTTP server: the routes of each protocol, over `lockstep.frontend`."""
