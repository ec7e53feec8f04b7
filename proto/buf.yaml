version: v2
lint:
  use: [STANDARD]
  # Generate and GenerateStream take the same request.
  except: [RPC_REQUEST_RESPONSE_UNIQUE, RPC_REQUEST_STANDARD_NAME]
breaking:
  use: [FILE]
