"""The formats of OpenAI's requests and responses, which HTTP routes and gRPC batches both use."""
