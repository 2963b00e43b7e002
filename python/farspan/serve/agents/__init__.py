"""What the Responses API and the Messages API share."""
