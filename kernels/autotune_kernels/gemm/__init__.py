"""Matrix multiplication: C[b] = A[b] @ B[b], with A of M x K, B of K x N and a dense C."""
