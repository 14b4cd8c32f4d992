from vllm_dllm.tools.bench.head import main

if __name__ == "__main__":
    main()
