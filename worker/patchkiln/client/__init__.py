"""The Python client: `Client`, `Job` and `Draft`, their asyncio forms, and the transports below them."""
