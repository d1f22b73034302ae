"""The ways in: pages, API routes and sockets. Each parses, authorises, calls one function and renders."""
