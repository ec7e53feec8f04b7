"""What the translations of Chat Completions, Responses and Messages to the one internal request share."""
