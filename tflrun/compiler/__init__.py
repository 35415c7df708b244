"""From a graph to a plan, without any driver."""
