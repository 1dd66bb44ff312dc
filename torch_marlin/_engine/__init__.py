"""Runs requests on a decoder: the scheduler, its pages, the sampler and the replay of steps. No transformers here."""
