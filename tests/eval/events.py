"""A stand-in for CUDA's events."""


def event_on(milliseconds):
    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.at = milliseconds()

        def elapsed_time(self, end):
            return end.at - self.at

        def synchronize(self):
            pass

    return Event
