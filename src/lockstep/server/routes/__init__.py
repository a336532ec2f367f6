"""One folder for each protocol. A folder lists its routes in `ENDPOINTS`, which `lockstep.server.app` gathers."""
