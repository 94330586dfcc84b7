#[cfg(test)]
mod tests {
    #[test]
    fn flaky() {
        assert!(std::fs::create_dir("tried").is_err());
    }

    #[test]
    fn hopeless() {
        assert_eq!(1, 2);
    }

    #[test]
    #[ignore]
    fn ignored() {
        assert_eq!(1, 2);
    }
}
