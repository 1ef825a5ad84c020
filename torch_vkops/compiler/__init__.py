"""The compiler. `dynamo` and `frozen` are its two entrances, and `executable` is the pipeline that they share."""
