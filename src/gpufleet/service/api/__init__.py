"""The web application: its middleware, its routes and its metrics."""
