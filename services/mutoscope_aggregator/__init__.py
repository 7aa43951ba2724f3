"""The load aggregator: hears every region's load, and publishes the routing table."""

from mutoscope_aggregator.aggregator import Aggregator

serve = Aggregator.run
