"""What the Megatron patch and the adapters share. A host is a library whose model or trainer they run inside."""
