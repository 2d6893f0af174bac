version: v2
lint:
  use:
    - STANDARD
  except:
    # The unary and the streaming append carry the same messages on purpose.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
  ignore:
    # gRPC chose these names.
    - grpc/health
    - grpc/reflection
    # The Open Inference Protocol chose these.
    - inference
    # The SMG gateway chose these.
    - vllm
breaking:
  use:
    - FILE
