"""Runs plans on the device: capture, binding to pipelines, the eager cache and autotuning."""
