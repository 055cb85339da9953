version: v2
lint:
  use:
    - STANDARD
  ignore_only: # the Open Inference Protocol fixes these names
    ENUM_VALUE_PREFIX: [inference]
    ENUM_ZERO_VALUE_SUFFIX: [inference]
    PACKAGE_VERSION_SUFFIX: [inference]
    RPC_REQUEST_RESPONSE_UNIQUE: [inference]
    RPC_REQUEST_STANDARD_NAME: [inference]
breaking:
  use:
    - FILE
