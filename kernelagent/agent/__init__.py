"""The LLM clients, and the work that uses them and the evaluator."""
