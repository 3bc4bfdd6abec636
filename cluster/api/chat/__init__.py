"""What the chat protocols share: they translate to one request type, and from one event stream."""
