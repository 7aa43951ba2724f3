"""NATS as the services use it: connection, life cycle, large payloads and tracing."""
