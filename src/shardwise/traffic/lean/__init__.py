"""The lean transport: small reads over keep-alive connections of our own."""
