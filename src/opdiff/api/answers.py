"""What a command does to the earlier answer before it imports a verb."""

from opdiff.pipeline.answers import replacing_answer

__all__ = ["replacing_answer"]
