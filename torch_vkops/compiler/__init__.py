"""The model compiler. `dynamo` and `frozen` are its two front ends, and `executable` holds the steps they share."""
