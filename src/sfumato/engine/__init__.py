"""From a request to a stream of events: the scheduler decides what runs next, and the runner runs it."""
