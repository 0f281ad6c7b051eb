"""The experts of a mixture of experts, on packed weights."""
